import numpy as np
import pytest
import tensorflow as tf

from tests.oracle import floats

raw, signal = tf.raw_ops, tf.signal


def generate_complex_array(*shape, seed=0):
    return (floats(*shape, seed=seed) + 1j * floats(*shape, seed=seed + 100)).astype(np.complex64)


# direct DFT matrices, a large prime, and factored lengths
@pytest.mark.parametrize("length", [1, 2, 7, 16, 30, 521, 1000, 2048])
def test_one_axis(check, length):
    def run_model(x, z):
        spectrum = z[:, : length // 2 + 1]
        return signal.rfft(x), signal.fft(z), signal.ifft(z), signal.irfft(spectrum, [length])

    also = [[floats(1, length), generate_complex_array(1, length)]]
    check(run_model, floats(3, length), generate_complex_array(3, length), shapes=[(None, length)] * 2, also=also)


@pytest.mark.parametrize("lengths", [(4, 8), (2, 2), (1, 4), (8, 16), (3, 8), (4, 5), (7, 12)])
def test_two_axes_truncated_and_padded(check, lengths):
    check(
        lambda x, z: (signal.rfft2d(x, lengths), signal.irfft2d(z, lengths)),
        floats(2, 5, 9),
        generate_complex_array(2, 5, 6),
    )


def test_several_axes(check):
    def run_model(x, z):
        return signal.rfft3d(x), signal.irfft3d(z), signal.fft2d(z), signal.ifft2d(z), signal.fft3d(z), signal.ifft3d(z)

    check(run_model, floats(2, 3, 4, 6), generate_complex_array(3, 4, 5))


def test_lengths_known_only_at_run_time(check):
    def run_model(x):
        spectrum = signal.rfft(x)
        return spectrum, signal.irfft(spectrum), signal.ifft(spectrum)

    check(run_model, floats(2, 12), shapes=[(None, None)], also=[[floats(1, 9)]])


def test_stft_round_trip(check):
    def run_model(x):
        spectrum = signal.stft(x, 24, 8)
        masked = tf.cast(tf.abs(spectrum) * 0.5, tf.complex64) * tf.exp(
            1j * tf.cast(tf.math.angle(spectrum), tf.complex64)
        )
        return tf.abs(spectrum), signal.inverse_stft(masked, 24, 8)

    result = check(run_model, floats(2, 80))
    assert result.operators["RFFT2D"] == 1
    assert "BITCAST" not in result.operators


COMPLEX = {
    "parts": lambda z, w: [tf.math.real(z), tf.math.imag(z), tf.abs(z), tf.math.angle(z), tf.math.conj(z)],
    "construction": lambda z, w: [
        tf.complex(tf.math.imag(z), 2.0),
        tf.cast(tf.abs(z), tf.complex64),
        tf.cast(z, tf.float32),
    ],
    "arithmetic": lambda z, w: [z + w, z - w[0], z * w, z / w, -z, z * 2j, tf.square(z), z / 3, 1 / z],
    "functions": lambda z, w: [tf.exp(z), tf.math.log(z), tf.sqrt(z)],
    "comparisons": lambda z, w: [tf.equal(z, tf.math.conj(z)), tf.not_equal(z, z[0]), tf.where(tf.abs(z) > 1, z, w)],
    "sums": lambda z, w: [tf.reduce_sum(z, 0), tf.reduce_mean(z), tf.cumsum(z, 1), tf.add_n([z, w, z])],
    "products": lambda z, w: [tf.matmul(z, w, transpose_b=True), tf.matmul(z[None], w[None], adjoint_a=True)],
    "slices": lambda z, w: [z[1:, ::2], tf.gather(z, [2, 0], axis=1), *tf.split(z, 2, 1), *tf.unstack(w), z[::-1]],
    "joins": lambda z, w: [tf.concat([z, w], 1), tf.stack([z, w]), tf.pad(z, [[1, 0], [0, 2]]), tf.tile(z, [2, 1])],
    "shapes": lambda z, w: [
        tf.transpose(z),
        tf.transpose(z, conjugate=True),
        tf.reshape(z * w, [-1]),
        tf.zeros_like(z),
    ],
}


@pytest.mark.parametrize("case", COMPLEX)
def test_complex(check, case):
    check(COMPLEX[case], generate_complex_array(3, 4), generate_complex_array(3, 4, seed=1))


def test_complex_sign(check):
    check(tf.sign, generate_complex_array(3, 4), allow_float64_narrowing=True)  # TensorFlow divides in complex128


def test_double_precision_parts(check):
    check(lambda z: [tf.math.real(z), tf.math.imag(z), tf.abs(z)], generate_complex_array(3, 4).astype(np.complex128))


@pytest.mark.parametrize(("window", "stride", "squared"), [(64, 16, True), (50, 70, False)])
def test_spectrogram(check, window, stride, squared):
    def run_model(x):
        return raw.AudioSpectrogram(input=x, window_size=window, stride=stride, magnitude_squared=squared)

    result = check(run_model, floats(300, 2), shapes=[(None, 2)], also=[[floats(130, 2)]])
    assert result.verification.status == "verified"


@pytest.mark.parametrize(("low", "high", "custom"), [(20, 4000, True), (125, 8000, True), (20.5, 3800.25, False)])
def test_mfcc(check, low, high, custom):
    def run_model(x):
        limits = {"lower_frequency_limit": low, "upper_frequency_limit": high}
        return raw.Mfcc(spectrogram=x * x, sample_rate=16000, dct_coefficient_count=10, **limits)

    result = check(run_model, floats(2, 3, 257))
    assert ("Mfcc" in result.operators) == custom
    assert result.verification.status == "verified"


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("blank", [-1, 0])
def test_greedy_decoder(check, merge, blank):
    def run_model(logits, lengths):
        lengths = tf.minimum(lengths, tf.shape(logits)[0])
        return raw.CTCGreedyDecoder(inputs=logits, sequence_length=lengths, merge_repeated=merge, blank_index=blank)

    also = [[floats(4, 2, 3), np.int32([0, 0])]]
    check(run_model, floats(12, 3, 3), np.int32([12, 0, 7]), shapes=[(None, None, 3), (None,)], also=also)
