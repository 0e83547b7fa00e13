"""A job for step.py: step_job.py's small model, in Flax and Optax."""

import sys
import time

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState

WIDTH, VOCABULARY = 384, 8192


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.SelfAttention(WIDTH // 64)(nn.LayerNorm()(x), nn.make_causal_mask(x[..., 0]))
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = (embed := nn.Embed(VOCABULARY, WIDTH))(tokens)
        for _ in range(4):
            x = Block()(x)
        return embed.attend(nn.LayerNorm()(x))


def train_step(state, tokens):
    def loss_of(params):
        logits = state.apply_fn(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def main(_device, _size, mode, _way):
    key, model = jax.random.key(0), Transformer()
    tokens = jax.random.randint(key, (8, 129), 0, VOCABULARY)
    params = jax.jit(model.init)(key, tokens)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-5))
    print(sum(each.size for each in jax.tree.leaves(params)), flush=True)
    step = jax.jit(train_step, donate_argnums=0 if mode == "jax_donated" else ())
    for steps in sys.stdin:
        started = time.perf_counter()
        for _ in range(int(steps)):
            state, _ = step(state, tokens)
        jax.block_until_ready(jax.live_arrays())  # also what finitewatch has launched
        print(time.perf_counter() - started, 0, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
