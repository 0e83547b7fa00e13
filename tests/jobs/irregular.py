"""Loops that are not one batch and one optimizer. Each prints its own step numbers."""

import copy
from types import SimpleNamespace

import torch
from parts import DEVICE, NAN, Net, batch, main, show, train, with_sgd
from torch import nn


def update(model, optimizer, bad=False):
    optimizer.zero_grad()
    loss = model(batch(bad)).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def resumed(how):
    model, optimizer = with_sgd(Net())
    if how == "range":
        for step in range(500, 506):
            show(step, update(model, optimizer, step == 503))
    elif how == "counter":
        global_step = 500
        for _epoch in range(3):
            for step, _ in enumerate("ab"):
                show(step, update(model, optimizer, global_step == 503))
                global_step += 1
    elif how == "key":
        state = {"step": 500}
        for _ in range(6):
            show(state["step"], update(model, optimizer, state["step"] == 503))
            state["step"] += 1
    elif how == "computed":
        for epoch in range(250, 253):
            for index, _ in enumerate("ab"):
                global_step = 2 * epoch + index
                show(global_step, update(model, optimizer, global_step == 503))
    elif how == "method":

        def train_step(self):
            show(self.state.step, update(model, optimizer, self.state.step == 503))
            self.state.step += 1

        trainer = SimpleNamespace(state=SimpleNamespace(step=500))
        for _epoch in range(3):
            for _ in enumerate("ab"):
                train_step(trainer)
    else:
        state = SimpleNamespace(step=500)
        while state.step < 506:
            state.step += 1
            show(state.step, update(model, optimizer, state.step == 503))


def epochs():
    model, optimizer = with_sgd(Net())
    for epoch in range(3):
        with torch.no_grad():
            model.eval()(batch())
        model.train()
        for step in range(4):
            show(step, update(model, optimizer, (epoch, step) == (1, 2)))


def warms_up_and_skips():
    model, optimizer = with_sgd(Net())
    for _ in range(3):
        update(model, optimizer)
    for step in range(9):
        if step in (2, 3):
            continue
        show(step, update(model, optimizer, step == 6))


def critic_first(loop):
    """The loop's variable has no telling name, or there is none."""
    critic, maker = with_sgd(Net()), with_sgd(Net())
    if loop == "epochs":
        for epoch in range(2):
            for name in "abc":
                for k in range(3):
                    update(*critic, (epoch, name, k) == (1, "b", 1))
                show(0, update(*maker))
    else:
        names = iter("abcdef")
        while name := next(names, None):
            for k in range(3):
                update(*critic, (name, k) == ("e", 1))
            for _ in range(2):
                show(0, update(*maker))


def generator_first():
    critic, maker = with_sgd(Net()), with_sgd(Net())
    for n in range(7):
        show(n, update(*maker, n == 4))
        for _ in range(3):
            update(*critic)


def alternates():
    first, second = with_sgd(Net()), with_sgd(Net())
    for n in range(8):
        if n % 2:
            show(n, update(*first, n == 5))
        else:
            show(n, update(*second))


def policy_gradient(mode):
    model, optimizer = with_sgd(Net())
    for n in range(6):
        model.train(mode == "train")
        with torch.no_grad():
            for _ in range(20):
                model(batch())
        model.train()
        for epoch in range(3):
            for start in range(0, 8, 4):
                loss = update(model, optimizer, (n, epoch, start) == (4, 1, 4))
        show(n, loss)


def trials():
    """Each trial evaluates first, as a policy gradient's rollouts do, but its steps are inside."""
    for trial in range(2):
        model, optimizer = with_sgd(Net())
        with torch.no_grad():
            model(batch())
        for n in range(4):
            show(n, update(model, optimizer, (trial, n) == (1, 2)))


def validates(when, calls="1"):
    model, optimizer = with_sgd(Net())

    def validate(step):
        model.eval().blocks[1].root.fault = "forward" if step == 4 else None
        with torch.set_grad_enabled(when == "with gradients"):
            for _ in range(int(calls)):
                show(step, model(batch()).mean())
        model.train().blocks[1].root.fault = None

    for step in range(7):
        if when == "before" and step % 2 == 0:
            validate(step)
        show(step, update(model, optimizer))
        if when != "before":
            validate(step)


def masks_its_teacher():
    class Depth(nn.Linear):
        def forward(self, x):
            return super().forward(x).where(x > -1, NAN)

    (model, optimizer), teacher = with_sgd(Net()), Depth(8, 8).to(DEVICE).eval()

    def loss_at(_):
        with torch.no_grad():
            target = teacher(x := batch())
        return (model(x) - target.nan_to_num()).square().mean()

    train(model, optimizer, loss_at, 15)


def averages(how):
    """The average is never called, and its weight overflows in step 4."""
    model, optimizer = with_sgd(Net())
    average = copy.deepcopy(model).requires_grad_(how == "data")
    for step in range(7):
        show(step, update(model, optimizer))
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                (mean.data if how == "data" else mean).lerp_(weight, 0.5)
            if step == 4:
                average.head.bias.data.fill_(float("inf"))


def loads_a_bad_weight():
    model, optimizer = with_sgd(Net())
    model(batch())
    weights = model.state_dict() | {"blocks.1.linear.bias": torch.full((8,), NAN)}
    model.load_state_dict(weights)
    train(model, optimizer, lambda _: model(batch()).square().mean(), 3)


def has_an_unused_bad_weight():
    model, optimizer = with_sgd(Net())
    model.spare = nn.Parameter(torch.full((2,), NAN, device=DEVICE))
    for step in range(6):
        show(step, update(model, optimizer, step == 3))


def clips(how):
    model, optimizer = with_sgd(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)))
    for step in range(6 if how == "divides" else 30):
        optimizer.zero_grad()
        factor = 1 if step < 3 else 0 if how == "divides" else 1e25
        (loss := model(batch()).mean() * factor).backward()
        if how in ("overflows", "raises"):
            nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=how == "raises")
        elif how == "in two calls":
            norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
            nn.utils.clip_grads_with_norm_(model.parameters(), 1, norm)
        else:
            for weight in model.parameters():
                weight.grad /= weight.grad.norm()
        optimizer.step()
        show(step, loss)


def steps_too_far(kind):
    model = nn.Linear(8, 1).to(DEVICE)
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.01)

    def loss_at(step):
        optimizer.param_groups[0]["lr"] = float("inf") if step == 3 else 0.01
        return model(batch()).mean() - 7

    train(model, optimizer, loss_at, 5)


if __name__ == "__main__":
    main(globals())
