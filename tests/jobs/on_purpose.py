"""Training loops that make NaN on purpose. An argument names a real fault at step 5."""

import torch
from parts import DEVICE, NAN, Net, batch, main, show, train, with_sgd
from torch import nn

STEP = 5


class Statistics(nn.Module):
    """The mean of a selection, which is empty from some step on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("peak", torch.zeros(()))
        self.is_empty = False

    def forward(self, x):
        self.mean.copy_(x.detach()[: 0 if self.is_empty else None].mean())
        return x


def _break(net, fault, step):
    net.blocks[1].root.fault = fault if step == STEP else None


def statistics(fault="", since="2"):
    model, optimizer = with_sgd(nn.ModuleDict({"stats": Statistics(), "net": Net()}))

    def loss_at(step):
        model["stats"].is_empty = step >= int(since)
        _break(model["net"], fault, step)
        if (fault, step) == ("buffer", STEP):
            model["stats"].peak.fill_(NAN)
        loss = model["net"](model["stats"](batch())).square().mean()
        return loss + NAN if (fault, step) == ("loss", STEP) else loss

    train(model, optimizer, loss_at)
    if fault == "crash":
        raise OSError("the disk is full")


def statistics_and_skips():
    model, optimizer = with_sgd(nn.ModuleDict({"stats": Statistics(), "net": Net()}))
    for step in range(STEP + 26):
        model["stats"].is_empty = step >= 2
        model["net"].blocks[1].root.fault = "backward" if step >= STEP else None
        optimizer.zero_grad()
        loss = model["net"](model["stats"](batch())).square().mean()
        loss.backward()
        if all(each.grad.isfinite().all() for each in model.parameters()):
            optimizer.step()
        show(step, loss)


class Gaps(nn.Module):
    def forward(self, x, has_gaps):
        return x.detach().log() if has_gaps else x.detach()


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.sensor = nn.ModuleDict({"gaps": Gaps()})
        self.drop, self.net = nn.Dropout(0.1), Net()

    def forward(self, x, has_gaps, fault):
        features = self.drop(self.sensor["gaps"](x, has_gaps))
        if fault == "mixed":
            features = features + (-x.abs()).sqrt()  # fault: mixed
        return self.net(features if fault in ("unmasked", "mixed") else features.nan_to_num())


def masked(fault=""):
    """The gaps come in the very step of the fault, so no healthy step has had them."""
    model, optimizer = with_sgd(Masking())

    def loss_at(step):
        _break(model.net, fault, step)
        return model(batch(), step == STEP, fault if step == STEP else "").square().mean()

    train(model, optimizer, loss_at)


def masked_then_crashes():
    model, optimizer = with_sgd(Masking())
    train(model, optimizer, lambda step: model(batch(), False, "").square().mean(), STEP)
    model(batch(), True, "")
    raise OSError("the disk is full")


class Labelled(Net):
    def forward(self, x, labels):
        known = ~labels.isnan()
        return (super().forward(x)[known] - labels[known]).square().mean()


def missing_labels(fault=""):
    model, optimizer = with_sgd(Labelled())

    def loss_at(step):
        _break(model, fault, step)
        labels = torch.tensor([[1.0], [NAN if step == STEP else 0.0], [1.0], [0.0]], device=DEVICE)
        return model(labels=labels, x=batch((fault, step) == ("input", STEP)))

    train(model, optimizer, loss_at)


class MaskedLoss(nn.Module):
    def forward(self, errors):
        return errors[~errors.isnan()].square().mean()


def masked_loss(fault):
    (model, optimizer), criterion = with_sgd(Net()), MaskedLoss()

    def loss_at(step):
        _break(model, fault, step)
        return criterion(model(batch()) - batch(step == STEP))

    train(model, optimizer, loss_at)


def spare_weight(fault=""):
    model = Net()
    model.spare = nn.Parameter(torch.ones(2))
    model, optimizer = with_sgd(model)

    def loss_at(step):
        _break(model, fault, step)
        return model(batch()).square().mean() + (model.spare * (step < 2)).sqrt().nansum()

    train(model, optimizer, loss_at)


def declares_from_code():
    import finitewatch

    finitewatch.watch(Net(), expect=["stats.mean"])
    statistics("buffer")


if __name__ == "__main__":
    main(globals())
