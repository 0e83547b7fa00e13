"""Jobs of several processes, over gloo on loopback. `python ranks.py NAME` runs one."""

import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from parts import Net, batch, main, show, train, with_sgd
from torch import nn


def _start(rank, work, size, store, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    patience = timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size, timeout=patience)
    work(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()


def _fork(work, size, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        shared = work, size, Path(folder, "store").as_uri(), arguments
        torch.multiprocessing.start_processes(_start, shared, size, start_method="fork")


def _stage(rank, guilty, phase):
    net = Net()
    model, optimizer = with_sgd(net.blocks[0] if rank < 2 else net)
    root = (model if rank < 2 else model.blocks[0]).root
    for step in range(6):
        root.fault = phase if (rank, step) == (int(guilty), 3) else None
        optimizer.zero_grad()
        x = batch()
        if rank:
            dist.recv(x, rank - 1)
        x = (x * 1).requires_grad_()  # no longer the tensor that was received
        out = model(x)
        if rank == 2:
            (loss := out.square().mean()).backward()
            show(step, loss)
        else:
            dist.send(out.detach(), rank + 1)
            dist.irecv(gradient := torch.empty_like(out), rank + 1).wait()
            out.backward(gradient)
        if rank:
            dist.send(x.grad, rank - 1)
        optimizer.step()


def pipeline(guilty, phase):
    _fork(_stage, 3, guilty, phase)


def _replica(rank, reducer, phase):
    net = Net()
    model, optimizer = with_sgd(
        nn.parallel.DistributedDataParallel(net) if reducer == "ddp" else net
    )

    def reduce(*_):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)

    def loss_at(step):
        net.blocks[1].root.fault = phase if (rank, step) == (2, 3) else None
        return model(batch()).square().mean()

    if reducer == "by hand":
        optimizer.register_step_pre_hook(reduce)
    train(model, optimizer, loss_at, 6)


def data_parallel(reducer, phase):
    _fork(_replica, 3, reducer, phase)


def _shard(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    net, mesh = Net(), init_device_mesh("cpu", (2,))
    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def loss_at(step):
        net.blocks[1].root.fault = "backward" if (rank, step) == (1, 3) else None
        return net(batch()).square().mean()

    train(net, optimizer, loss_at, 6)


def fully_sharded():
    _fork(_shard, 2)


def _gated(rank, layout, fault):
    import compiled
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    model = net = compiled.Net()
    mesh, ways = init_device_mesh("cpu", (2,)), layout.split("+")
    for block in net.blocks:
        if "tensor" in ways:
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh, plan)
        if "block" in ways:
            block.compile(backend=compiled.compiler)
    for module in (*net.blocks, net) if "fsdp" in ways else ():
        fully_shard(module, mesh=mesh)
    if "ddp" in ways:
        model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
    if "model" in ways:
        model = compiled.compile_(model)
    x, labels = torch.ones(4, 8), torch.ones(4).long()

    def loss_at(step):
        compiled.plant(net, x, labels, fault, (rank, step) == (1, 3))
        return nn.functional.cross_entropy(model(x), labels)

    train(model, torch.optim.SGD(net.parameters(), lr=0.01, foreach=False), loss_at, 6)


def gated(layout, fault):
    _fork(_gated, 2, layout, fault)


def _scheduled(rank, name, fault):
    import compiled
    from torch.distributed import pipelining

    class Part(compiled.Block):
        def forward(self, x):
            return super().forward(x, 0)

    is_single = name in ("GPipe", "1F1B")
    count, cpu = 2 if is_single else 4, torch.device("cpu")
    parts = [Part(0.0) for _ in range(count // 2)]
    stages = [pipelining.PipelineStage(p, rank + 2 * i, count, cpu) for i, p in enumerate(parts)]
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages[0] if is_single else stages, 4, loss_fn=nn.functional.mse_loss
    )
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.01) for part in parts]
    for step in range(6):
        is_now = (rank, step) == (int(fault == "backward"), 3)
        parts[0].gate.heat.fill_(1e4 if is_now and fault == "forward" else 0.1)
        parts[0].gate.keep.fill_(0.0 if is_now and fault == "backward" else 1.0)
        if rank:
            schedule.step(target=torch.randn(16, 8), losses=(losses := []))
            show(step, sum(losses))
        else:
            schedule.step(torch.randn(16, 8))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def scheduled(name, fault):
    _fork(_scheduled, 2, name, fault)


def under_torchrun():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    model, optimizer = with_sgd(nn.parallel.DistributedDataParallel(Net()))

    def loss_at(step):
        loss = model(batch((dist.get_rank(), step) == (1, 2))).square().mean()
        if loss.isnan():
            raise SystemExit(7)
        return loss

    train(model, optimizer, loss_at)


def restarted_once(folder, bad_run):
    """Only rank 1 fails in the first run, so only its node counts a restart."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    rank, mark = dist.get_rank(), Path(folder, os.environ["RANK"])
    run = "second" if mark.exists() else "first"
    mark.write_text(os.environ["TORCHELASTIC_RESTART_COUNT"])
    model, optimizer = with_sgd(nn.parallel.DistributedDataParallel(Net()))

    def loss_at(step):
        if (run, step) == ("first", 6):
            time.sleep(0 if rank else 600)
            raise SystemExit(7)
        return model(batch((rank, step, run) == (1, 3, bad_run))).square().mean()

    train(model, optimizer, loss_at)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(globals())
