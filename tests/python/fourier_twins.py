"""The conformance table's rows for Fourier transforms, written again in JAX."""

import jax.numpy as jnp


def pairs(z):
    return jnp.stack([z.real, z.imag], -1)


def complex_sine(x):
    return jnp.sin(x[..., 0]) + 1j * jnp.sin(x[..., 1])


def stft(x, window, step):
    starts = range(0, x.shape[-1] - len(window) + 1, step)
    frames = jnp.stack([jnp.sin(x)[..., start : start + len(window)] for start in starts], -2)
    return pairs(jnp.fft.rfft(frames * window, norm="ortho"))


TWINS = {
    "fft": lambda x: pairs(jnp.fft.fft(complex_sine(x))),
    "fft_prime": lambda x: pairs(jnp.fft.fft(complex_sine(x), norm="ortho")),
    "ifft_padded": lambda x: pairs(jnp.fft.ifft(complex_sine(x), 75, 0)),
    "rfft": lambda x: pairs(jnp.fft.rfft(jnp.sin(x), 16, norm="forward")),
    "irfft": lambda x: jnp.fft.irfft(complex_sine(x)),
    "irfft_odd": lambda x: jnp.fft.irfft(complex_sine(x), 75),
    "stft": lambda x, window: stft(x, window, 5),
}
