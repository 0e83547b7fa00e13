"""Flax and Optax jobs. `python flax_jobs.py NAME` runs one. Most go wrong in step 23."""

import functools
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState


class Root(nn.Module):
    @nn.compact
    def __call__(self, x, scale):
        x = nn.Dense(8)(x)
        masked = jnp.where(x > 1e9, jnp.log(-jnp.abs(x)), x)  # its NaN never reaches the loss
        weights = jax.nn.softmax(
            jnp.where(jnp.arange(8) < 6, jax.lax.stop_gradient(masked), -jnp.inf)
        )
        return jnp.sqrt((x * x + 1) * scale) * weights  # fault: jax root


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, scale):
        x = Root(name="first")(x, 1.0)
        return nn.Dense(1, name="head")(nn.remat(Root)(name="second")(x, scale))


def loss_of(params, batch):
    return jnp.square(
        Net().apply({"params": params}, batch["x"], batch["scale"]) - batch["y"]
    ).mean()


def batch_at(step, fault):
    x, y = np.random.default_rng(step).normal(size=(2, 4, 8)).astype("float32")
    fault = fault if step == 23 else None
    x[1, 2], y[0, 0] = (np.nan if fault == kind else 1 for kind in ("input", "unused"))
    return {
        "x": x,
        "y": y[:, 1:2],
        "spare": y,
        "scale": {"forward": -1.0, "backward": 0.0}.get(fault, 1.0),
    }


def new_state(fault=None):
    params = jax.jit(Net().init)(jax.random.key(0), np.ones((4, 8)), 1.0)["params"]
    if fault == "weight":
        params["second"]["Dense_0"]["bias"] = jnp.full(8, jnp.nan)
    rate = optax.join_schedules(
        [lambda _: 0.01, lambda _: np.inf], [3 if fault == "optimizer" else 99]
    )
    return TrainState.create(apply_fn=None, params=params, tx=optax.adam(rate))


def one_function(fault, donates=""):
    @functools.partial(jax.jit, static_argnames="label", donate_argnums=(0,) if donates else ())
    def train_step(state, batch, label):
        print("traced", label)
        loss, gradients = jax.value_and_grad(loss_of)(state.params, batch)
        jax.debug.print("{}", loss)
        return state.apply_gradients(grads=gradients), {"accuracy": jnp.nan * loss, "loss": loss}

    state = new_state(fault)
    for step in range(20, 26):
        state, metrics = train_step(state, batch_at(step, fault), "once")
        print(step, float(metrics["loss"]))


def two_functions(fault, update):
    gradients_of, state = jax.jit(jax.value_and_grad(loss_of)), new_state()

    def apply(state, gradients):
        return state.apply_gradients(grads=gradients)

    apply = jax.jit(apply) if update == "jitted" else apply
    for step in range(20, 26):
        loss, gradients = gradients_of(state.params, batch_at(step, fault))
        state = apply(state, gradients)
        print(step, float(loss))


def scans(fault):
    """Each call makes three updates, and the second can go wrong."""

    def update(state, batch):
        loss, gradients = jax.value_and_grad(loss_of)(state.params, batch)
        return state.apply_gradients(grads=gradients), loss

    three_updates, state = jax.jit(functools.partial(jax.lax.scan, update)), new_state()
    for step in range(20, 26):
        batches = [batch_at(step, each) for each in (None, fault, None)]
        state, _ = three_updates(state, jax.tree.map(lambda *each: np.stack(each), *batches))


def ahead_of_time():
    print(jax.jit(lambda x: x + 1).lower(1.0).compile()(1.0))


def validates():
    train = jax.jit(
        lambda state, batch: state.apply_gradients(grads=jax.grad(loss_of)(state.params, batch))
    )
    evaluate, state = jax.jit(loss_of), new_state()
    for step in range(20, 26):
        state = train(state, batch_at(step, None))
        print(step, float(evaluate(state.params, batch_at(step, "forward"))))


def nnx_model():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.inner, self.head = (nnx.Linear(8, n, rngs=nnx.Rngs(0)) for n in (8, 1))

        def __call__(self, x, scale):
            return self.head(jnp.sqrt(jnp.square(self.inner(x)) * scale))

    @nnx.jit
    def train_step(model, optimizer, batch):
        loss, gradients = nnx.value_and_grad(lambda m: m(batch["x"], batch["scale"]).mean())(model)
        optimizer.update(model, gradients)
        return loss

    model = Model()
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    for step in range(20, 26):
        print(step, float(train_step(model, optimizer, batch_at(step, "backward"))))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
