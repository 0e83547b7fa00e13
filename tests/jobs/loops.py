"""Training loops of many shapes, in one process. `python loops.py NAME` runs one."""

import copy
import gc
import io
import math
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from parts import DEVICE, NAN, Net, batch, main, show, train, with_sgd
from torch import nn
from torch.utils.checkpoint import checkpoint


def fault(phase):
    model, optimizer = with_sgd(Net())

    def loss_at(step):
        model.blocks[1].root.fault = phase if step == 3 else None
        return model(batch(phase == "input" and step == 3)).square().mean()

    train(model, optimizer, loss_at)


def between_builtins(where, width):
    """The fault is in the model's own code or in the loss, and clipping spreads it everywhere."""

    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
            self.head = nn.Linear(8, int(width))

        def forward(self, x, scale):
            hidden = (self.second(self.first(x)).square() * scale).sqrt()  # fault: wide
            return self.head(hidden)

    model, optimizer = with_sgd(nn.ModuleDict({"wide": Wide()}))

    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 1)

    def loss_at(step):
        out = model["wide"](batch(), scale=(where, step) != ("model", 3))
        loss = (out.square() * ((where, step) != ("loss", 3))).sqrt().mean()
        penalty = model["wide"].second.bias.square() * ((where, step) != ("penalty", 3))
        return loss + penalty.sqrt().sum()

    if where != "penalty":
        optimizer.register_step_pre_hook(clip)
    train(model, optimizer, loss_at)


def deep_stack(depth):
    layers = [each for _ in range(30) for each in (nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())]
    model, optimizer = with_sgd(nn.Sequential(*layers))

    def loss_at(step):
        if step == 2:
            model[int(depth)].bias.data[0] = math.inf
        return model(batch()).square().mean()

    train(model, optimizer, loss_at, 4)


def gradient_overflows():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3))).half()
    model, optimizer = with_sgd(nn.ModuleDict({"stack": model}))

    def loss_at(step):
        if step == 3:
            model["stack"][1].weight.data.fill_(3e4)
        return model["stack"](batch().half() * 1e-3).float().sum() * (1000 if step == 3 else 1)

    train(model, optimizer, loss_at)


def accumulation():
    model, optimizer = with_sgd(Net())
    for index in range(24):
        model.blocks[0].root.fault = "forward" if index == 14 else None
        loss = model(batch()).square().mean() / 4
        loss.backward()
        if index % 4 == 3:
            optimizer.step()
            model.zero_grad()
            show(index, loss)


def accumulation_that_skips_a_micro_batch():
    model, optimizer = with_sgd(Net())
    for step in range(6):
        for micro in range(3):
            model.blocks[0].root.fault = "backward" if (step, micro) == (5, 1) else None
            loss = model(batch()).square().mean()
            if (step, micro) not in ((1, 0), (2, 2)):
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        show(step, loss)


@dataclass
class Output:
    parts: dict


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 2)

    def forward(self, *, features, shift):
        mean, spread = self.linear(features).unbind(1)
        return Output({"mean": mean, "more": [None, (spread.abs() + shift).log()]})  # fault: log


def dict_outputs(where):
    model, optimizer = with_sgd(nn.ModuleDict({"heads": Heads()}))

    def loss_at(step):
        shift = -9 if (where, step) == ("output", 4) else 1
        parts = model["heads"](features=batch((where, step) == ("keyword", 4)), shift=shift).parts
        return parts["mean"].square().mean() + parts["more"][1].mean()

    train(model, optimizer, loss_at)


def checkpointing(reentrant, phase):
    class Checkpointed(Net):
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant == "reentrant")
            return self.head(x)

    model, optimizer = with_sgd(Checkpointed())

    def loss_at(step):
        model.blocks[1].root.fault = phase if step == 2 else None
        return model(batch()).square().mean()

    train(model, optimizer, loss_at)


def skipping(model, loss_at, steps=10):
    model, optimizer = with_sgd(model)
    for step in range(steps):
        loss = loss_at(model, step)
        show(step, loss)
        if not torch.isfinite(loss):
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def batch_norm():
    """The loop skips the bad batch, but the running mean has already taken it in."""
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    skipping(model, lambda model, step: model(batch(step == 4)).square().mean())


def batch_norm_overflows():
    model, optimizer = with_sgd(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1)).half())
    train(model, optimizer, lambda step: model(batch().half() * (3000 if step == 4 else 1)).mean())


def skips_bad_batches(*bad):
    skipping(Net(), lambda model, step: model(batch(str(step) in bad)).square().mean())


def skips_bad_labels(*bad):
    def loss_at(model, step):
        return F.mse_loss(model(batch()).expand(4, 8), batch(str(step) in bad))

    skipping(Net(), loss_at)


def skips_bad_gradients():
    """Clears the gradients between forward and backward, and skips step 2 by hand."""
    model, optimizer = with_sgd(Net())
    for step in range(8):
        model.blocks[0].root.fault = "backward" if step == 2 else None
        loss = model(batch(step == 5)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        if step != 2:
            optimizer.step()
        show(step, loss)


def raises(where):
    model, optimizer = with_sgd(Net())

    def loss_at(step):
        out = model(batch(where == "input" and step == 3))
        loss = (out.square() * (step != 3)).log().mean()  # fault: raises
        if not math.isfinite(loss.item()):
            raise FloatingPointError("the loss is not finite")
        return loss

    train(model, optimizer, loss_at)


def raises_inside_the_model():
    class Policy(Net):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0, validate_args=True).mean

    model, optimizer = with_sgd(Policy())

    def loss_at(step):
        model.blocks[0].root.fault = "forward" if step == 2 else None
        return model(batch()).square().mean()

    train(model, optimizer, loss_at)


def raises_for_another_reason():
    model, optimizer = with_sgd(Net())
    train(model, optimizer, lambda step: model(batch()).square().mean() + 1 / (step - 3))


def scaler(first_bad, init_scale, steps, fused="no"):
    model = Net().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused == "fused")
    scale = torch.amp.GradScaler(DEVICE, init_scale=float(init_scale))
    for step in range(int(steps)):
        model.blocks[1].root.fault = "backward" if step >= int(first_bad) else None
        optimizer.zero_grad()
        loss = model(batch()).square().mean()
        scale.scale(loss).backward()
        scale.step(optimizer)
        scale.update()
        show(step, loss)


def adversarial():
    (maker, making), (critic, judging) = with_sgd(nn.Linear(8, 8)), with_sgd(Net())
    for step in range(8):
        judging.zero_grad()
        critic(batch(step == 5)).mean().backward()
        (-critic(maker(batch()).detach()).mean()).backward()
        judging.step()
        if step % 2:
            making.zero_grad()
            loss = critic(maker(batch())).mean()
            loss.backward()
            making.step()
            show(step, loss)


def no_optimizer():
    model = Net().to(DEVICE)
    for step in range(8):
        loss = model(batch(step == 4)).square().mean()
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
        show(step, loss)


def closure():
    model = Net().to(DEVICE)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    for step in range(5):
        x = batch(step == 3)

        def evaluate(x=x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        show(step, optimizer.step(evaluate))


def recurrent():
    model, optimizer = with_sgd(nn.ModuleDict({"cell": nn.GRUCell(8, 8)}))

    def loss_at(step):
        state = None
        for index in range(5):
            state = model["cell"](batch((step, index) == (4, 3)), state)
        return state.square().mean()

    train(model, optimizer, loss_at)


def evaluation():
    """Validation, with and without no_grad, is no step."""
    model, optimizer = with_sgd(Net())
    model(batch())

    def loss_at(step):
        model.eval()
        for _ in range(12):
            show(step, model(batch()).mean())
        with torch.inference_mode():
            for _ in range(300):
                model(batch())
        return model.train()(batch(step == 3)).square().mean()

    train(model, optimizer, loss_at, 5)


def loop_inside_a_module():
    class Trainer(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.optimizer = with_sgd(Net())

        def forward(self):
            train(self.net, self.optimizer, lambda step: self.net(batch(step == 5)).square().mean())

    Trainer()()


def leaves_no_garbage():
    model, optimizer = with_sgd(Net())
    gc.disable()
    for steps in (5, 100):
        gc.collect()
        train(model, optimizer, lambda _: model(batch()).square().mean(), steps)
    assert gc.collect() < 100
    model(batch())
    assert not torch.autograd._profiler_enabled()


def infers():
    model = Net().to(DEVICE).eval()
    with torch.no_grad():
        for step in range(50):
            show(step, model(batch(step == 7)).sum())
            assert not torch.autograd._profiler_enabled()
            time.sleep(0.05)


def logs_a_nan():
    """Healthy: the mean of nothing is only logged."""
    model, optimizer = with_sgd(Net())

    def loss_at(_):
        total = 0
        for _ in range(3):
            out = model(batch())
            _of_outliers = out[out > 1e9].mean()
            total = total + out.square().mean()
        return total

    train(model, optimizer, loss_at)


def gradient_penalty():
    """Healthy: while the scale is too high, the penalty makes the loss infinite too."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    scale = torch.amp.GradScaler(DEVICE, init_scale=2.0**26)
    for step in range(20):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = model(batch()).float().square().mean()
        scaled = torch.autograd.grad(scale.scale(loss), model.parameters(), create_graph=True)
        loss = loss + sum((each / scale.get_scale()).square().sum() for each in scaled)
        scale.scale(loss).backward()
        scale.step(optimizer)
        scale.update()
        show(step, loss)


def replaces_a_bad_loss():
    model, optimizer = with_sgd(Net())

    def loss_at(step):
        loss = model(batch(step >= 3)).square().mean()
        return torch.zeros((), requires_grad=True) if loss.isnan() else loss

    train(model, optimizer, loss_at, 10)


def meta_learning():
    model, optimizer = with_sgd(Net())

    def loss_at(step):
        weights = {name: each * 1 for name, each in model.named_parameters()}
        return torch.func.functional_call(model, weights, batch(step == 4)).square().mean()

    for step in range(6):
        optimizer.zero_grad()
        for task in range(3):
            (loss := loss_at(step if task == 2 else 0)).backward()
        optimizer.step()
        show(step, loss)


def perturbed():
    model, optimizer = with_sgd(Net())
    shift = torch.zeros(8, device=DEVICE, requires_grad=True)
    train(model, optimizer, lambda step: model(batch(step == 2) + shift).square().mean())


def teacher():
    model, optimizer = with_sgd(nn.ModuleDict({"student": Net(), "teacher": Net()}))
    model["teacher"].requires_grad_(False)

    def loss_at(step):
        if step == 3:
            model["teacher"].head.weight.data.mul_(NAN)  # fault: teacher
        return F.mse_loss(model["student"](x := batch()), model["teacher"](x))

    train(model, optimizer, loss_at)


def new_thread_each_step():
    model, optimizer = with_sgd(Net())
    for step in range(6):
        with ThreadPoolExecutor(step + 1) as pool:
            [pool.submit(time.sleep, 0.05) for _ in range(step)]
            pool.submit(train, model, optimizer, lambda _, s=step: model(batch(s == 4)).mean(), 1)


def two_threads():
    def work(model, optimizer):
        def loss_at(_):
            both.wait()
            loss = model(batch()).mean()
            both.wait()
            return loss * 0 + 1

        train(model, optimizer, loss_at, 4)

    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        for each in [pool.submit(work, *with_sgd(Net())) for _ in range(2)]:
            each.result()


def sweep():
    kept = []
    for bad in (2, None, 3):
        kept.append(with_sgd(Net()))
        train(*kept[-1], lambda step, bad=bad: kept[-1][0](batch(step == bad)).square().mean(), 6)


def loss_module():
    model, optimizer = with_sgd(Net())
    criterion = nn.MSELoss()
    train(model, optimizer, lambda step: criterion(model(batch()).expand(4, 8), batch(step == 2)))


def missing_values():
    """Healthy: NaN marks a missing feature. It also copies and pickles its model."""

    class Imputing(Net):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    model, optimizer = with_sgd(Imputing())

    def loss_at(step):
        model.blocks[0].root.fault = (
            "forward" if step == 6 and os.environ.get("THEN_FAIL") else None
        )
        with warnings.catch_warnings(action="error"):
            torch.save(copy.deepcopy(model.blocks), io.BytesIO())
        return model(batch(bad=True)).square().mean()

    train(model, optimizer, loss_at)


def cleans_its_gradients():
    model, optimizer = with_sgd(Net())
    model.blocks[0].root.fault = "backward"
    for step in range(30):
        optimizer.zero_grad()
        loss = model(batch()).square().mean()
        loss.backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)
        optimizer.step()
        show(step, loss)


def masked_from_the_start():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.softmax = nn.Linear(8, 8), nn.Softmax(-1)

        def forward(self, x, padding):
            return self.softmax(self.linear(x).masked_fill(padding, -math.inf))  # fault: softmax

    model, optimizer = with_sgd(Attention())
    padding = (torch.arange(8) >= torch.tensor([[3], [0], [5], [8]])).to(DEVICE)
    train(model, optimizer, lambda _: model(batch(), padding).square().mean())


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, optimizer = with_sgd(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    mask = nn.Transformer.generate_square_subsequent_mask(4, DEVICE)

    def loss_at(step):
        if step == 4:
            model.layers[1].linear2.weight.data.fill_(3e38)
        return model(batch()[None], mask=mask).square().mean()

    train(model, optimizer, loss_at)


def sparse_and_transformed():
    """Healthy, with sparse gradients, a lazy module, torch.func and a data loader's workers."""
    model = nn.Sequential(nn.Embedding(9, 8, sparse=True), nn.LazyLinear(1))
    model, optimizer = with_sgd(model)
    tokens = iter(torch.utils.data.DataLoader(list(range(9)) * 4, 4, num_workers=1))

    def loss_at(_):
        loss = model(next(tokens).to(DEVICE)).square().mean()
        return loss + torch.func.vmap(model[1])(batch()).mean()

    train(model, optimizer, loss_at)


def grows():
    model, optimizer = with_sgd(nn.Sequential(nn.Identity(), nn.Linear(8, 1)).half())
    model[1].weight.data.fill_(4)
    x = torch.ones(4, 8, device=DEVICE).half()
    train(model, optimizer, lambda step: model(x * 4.0**step).float().mean() * 0, 6)


def resumes(every):
    import finitewatch

    model, optimizer = with_sgd(Net())
    finitewatch.set_step(1000)

    def loss_at(step):
        if every == "step":
            finitewatch.set_step(1000 + 10 * step)
        return model(batch(step == 3)).square().mean()

    train(model, optimizer, loss_at)


def watches_itself():
    import finitewatch

    model, optimizer = with_sgd(Net())
    finitewatch.watch(model, optimizer, job_id="from code", deep=range(3, 4))

    def loss_at(step):
        model.blocks[1].root.fault = "forward" if step == 3 else None
        return model.head(model.blocks[1](model.stem(batch()))).square().mean()

    train(model, optimizer, loss_at)


def _resend(number, _frame):
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def terminated(how):
    handlers = {"resends": _resend, "exits at once": lambda *_: os._exit(0)}
    if how in handlers:
        signal.signal(signal.SIGTERM, handlers[how])
    model, optimizer = with_sgd(Net())
    train(model, optimizer, lambda step: model(batch()).square().mean(), 2)
    if how == "own handler" and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        print(signal.signal(signal.SIGTERM, lambda *_: print("saved")))
    loss = model(batch(bad=True)).square().mean()
    show(2, loss)
    if how == "stuck":
        import ctypes

        # A signal does not interrupt the wait for a mutex, as with a collective that hangs.
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        os.system(f"(sleep 0.3; kill {os.getpid()}) &")
        libc.pthread_mutex_lock(mutex)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(2)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.keep = 1.0

    def forward(self, x):
        return x + (self.mlp(self.norm(x)).square() * self.keep + self.keep).sqrt()


def builtins_in_a_block(phase):
    """Healthy steps do not process such calls at all."""
    model, optimizer = with_sgd(nn.Sequential(nn.Linear(8, 8), Residual(), Residual()))

    def loss_at(step):
        if step == 3 and phase == "forward":
            model[2].norm.bias.data.fill_(1)
            model[2].mlp[0].weight.data.fill_(3e38)
        if step == 3 and phase == "backward":
            model[1].keep = 0.0
        return model(batch()).square().mean()

    train(model, optimizer, loss_at, 5)


class Batch:
    def __init__(self, x):
        self.x = x


class Unpacks(Net):
    def forward(self, x):
        while not torch.is_tensor(x):
            x = x.x if isinstance(x, Batch) else x[-1]
        return super().forward(x * 1)


def nested_input(how):
    model, optimizer = with_sgd(Unpacks())
    wrap = {
        "long": lambda x: [batch()] * 1000 + [x],
        "deep": lambda x: [[[[[[[[x]]]]]]]],
        "after numbers": lambda x: [list(range(100_000)), x],
        "object": Batch,
        "too long": lambda x: [[]] * 20_000 + [x],
    }[how]
    train(model, optimizer, lambda step: model(wrap(batch(bad=step == 3))).square().mean(), 5)


def keeps_its_locals(rate="0.1"):
    settings = locals()
    model, optimizer = with_sgd(Net())
    for step in range(4):
        optimizer.zero_grad()
        loss = 0
        for _ in range(2):
            loss = loss + model(batch()).square().mean()
        loss.backward()
        optimizer.step()
        rate = step
        print(settings)


def watcher_breaks():
    from finitewatch.agent.pytorch import activations

    model, optimizer = with_sgd(Net())

    def loss_at(step):
        if step == 3:
            activations.readable = None
        return model(batch()).square().mean()

    train(model, optimizer, loss_at)


def profiles_itself():
    model, optimizer = with_sgd(Net())
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    def loss_at(step):
        loss = model(batch()).square().mean()
        if step == 2:  # inside the first window
            profiler.start()
        return loss

    train(model, optimizer, loss_at)
    profiler.stop()
    print(sum(event.name == "aten::addmm" for event in profiler.events()))


def multiplies(stop_file):
    model, optimizer = with_sgd(nn.Sequential(nn.Linear(96, 160), nn.GELU(), nn.Linear(160, 32)))
    while not os.path.exists(stop_file):  # noqa: PTH110
        train(model, optimizer, lambda _: model(torch.ones(48, 96, device=DEVICE)).mean() * 0, 1)
        time.sleep(0.01)


if __name__ == "__main__":
    main(globals())
