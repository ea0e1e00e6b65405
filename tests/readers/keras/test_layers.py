"""Each family of layers, in both Keras versions and both containers. Each model covers many cases."""

import numpy as np
import pytest

import batchconv
from tests.oracle import floats, integers
from tests.readers.keras.oracle import build_model, is_keras3

CHANNELS_FIRST = {"data_format": "channels_first"}
TOKENS = np.array([[3, 1, 4, 0, 0], [0, 2, 0, 5, 6], [1, 2, 3, 4, 5]], np.int32)


def build_parallel_model(keras, layers, *arrays, **options):
    return build_model(keras, lambda x: [layer(x) for layer in layers], *arrays, **options)


def test_activations(keras, assert_matches_keras):
    L, x = keras.layers, floats(2, 3, 4, low=-7, high=7)
    names = "relu sigmoid tanh softmax elu selu softplus softsign swish gelu exponential hard_sigmoid mish linear"
    if is_keras3(keras):
        names += " relu6 leaky_relu hard_silu log_softmax celu glu hard_tanh hard_shrink soft_shrink tanh_shrink"
        names += " log_sigmoid squareplus sparse_plus sparse_sigmoid"
    layers = [L.Activation(name) for name in names.split()]
    layers += [L.ReLU(6), L.ReLU(2.5, 0.1, 0.5), L.ReLU(negative_slope=0.2), L.LeakyReLU(0.1), L.ELU(0.6)]
    layers += [L.PReLU(), L.PReLU(shared_axes=[1]), L.Softmax(1), L.Softmax([1, 2]), L.Dense(3, L.LeakyReLU(0.4))]
    assert_matches_keras(build_parallel_model(keras, layers, x), x)


def test_layers_over_one_axis(keras, assert_matches_keras):
    L, x = keras.layers, floats(2, 8, 4)
    layers = [
        L.Conv1D(3, 3, padding="causal", dilation_rate=2, activation="relu"),
        L.Conv1D(6, 2, 2, "same", groups=2, use_bias=False),
        L.DepthwiseConv1D(3, depth_multiplier=2),
        L.SeparableConv1D(3, 3, 2, "same"),
        L.Conv1DTranspose(2, 3, 2),
        L.MaxPooling1D(3, 2, "same"),
        L.AveragePooling1D(3, 2, "same"),
        L.GlobalMaxPooling1D(keepdims=True),
        L.GlobalAveragePooling1D(**CHANNELS_FIRST),
        L.ZeroPadding1D((1, 2)),
        L.Cropping1D((1, 0)),
        L.UpSampling1D(3),
        L.Dense(3, use_bias=False),
        L.EinsumDense("abc,cde->abde", (None, 2, 3), "tanh", bias_axes="d"),
        L.TimeDistributed(L.Dense(2)),
        L.Permute((2, 1)),
    ]
    assert_matches_keras(
        build_parallel_model(keras, layers, x, shapes=[(None, 4)]), x, extra_inputs=[(floats(1, 11, 4),)]
    )


def test_layers_over_two_axes(keras, assert_matches_keras):
    L, x = keras.layers, floats(2, 6, 7, 4)
    layers = [
        L.Conv2D(3, (2, 3), (2, 1), "same", activation="softmax"),
        L.Conv2D(4, 2, dilation_rate=2, groups=2),
        L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
        L.SeparableConv2D(3, 2, dilation_rate=2),
        L.Conv2DTranspose(2, 3, 2, "same"),
        L.Conv2DTranspose(2, (2, 3), 3, output_padding=(1, 2)),
        L.Conv2DTranspose(2, 3, 2, "same", output_padding=0),
        L.MaxPooling2D((2, 3)),
        L.AveragePooling2D(3, 2, "same"),
        L.GlobalAveragePooling2D(keepdims=True),
        L.GlobalMaxPooling2D(**CHANNELS_FIRST),
        L.ZeroPadding2D(((1, 0), (2, 3)), **CHANNELS_FIRST),
        L.Cropping2D(((1, 2), (0, 1)), **CHANNELS_FIRST),
        L.UpSampling2D((2, 3)),
        L.UpSampling2D(2, interpolation="bilinear", **CHANNELS_FIRST),
        L.UpSampling2D(2, interpolation="bicubic"),
        L.Flatten(**CHANNELS_FIRST),
        L.Reshape((-1, 14)),
        L.TimeDistributed(L.Conv1D(2, 3)),
        L.SpatialDropout2D(0.5),
    ]
    if is_keras3(keras):
        layers += [
            L.SpectralNormalization(L.Conv2D(2, 1)),
            L.Conv2D(3, 2, **CHANNELS_FIRST),
            L.MaxPooling2D(**CHANNELS_FIRST),
            L.AdaptiveAveragePooling2D((3, 1)),
        ]
    assert_matches_keras(build_parallel_model(keras, layers, x), x)


def test_layers_over_three_axes(keras, assert_matches_keras):
    L, x = keras.layers, floats(2, 4, 5, 4, 2)
    layers = [L.Conv3D(3, 2, (1, 2, 1), "same"), L.Conv3DTranspose(2, 2, 2), L.MaxPooling3D(), L.AveragePooling3D(2, 1)]
    layers += [L.GlobalAveragePooling3D(), L.ZeroPadding3D((1, 0, 2)), L.Cropping3D(1), L.UpSampling3D((1, 2, 3))]
    assert_matches_keras(build_parallel_model(keras, layers, x), x)


def test_normalization(keras, assert_matches_keras):
    L, x = keras.layers, floats(2, 4, 3, 6)
    layers = [L.BatchNormalization(), L.BatchNormalization(1, center=False), L.BatchNormalization(2, scale=False)]
    layers += [L.BatchNormalization(renorm=True), L.LayerNormalization(), L.LayerNormalization([1, 3], center=False)]
    layers += [
        L.GroupNormalization(3),
        L.GroupNormalization(2, 1),
        L.GroupNormalization(-1),
        L.UnitNormalization([1, 2]),
    ]
    if is_keras3(keras):
        layers += [L.RMSNormalization(), L.LayerNormalization(rms_scaling=True)]
    assert_matches_keras(build_parallel_model(keras, layers, x), x)


def test_batch_normalization_in_training_mode(keras, assert_matches_keras):
    x = floats(4, 3, 2)
    assert_matches_keras(build_model(keras, lambda x: keras.layers.BatchNormalization()(x, training=True), x), x)


def test_merging(keras, assert_matches_keras):
    L, arrays = keras.layers, (floats(2, 3, 4), floats(2, 3, 4, seed=1), floats(2, 4))

    def build(x, y, z):
        merged = [kind()([x, y, z]) for kind in (L.Add, L.Multiply, L.Average, L.Maximum, L.Minimum)]
        dots = [L.Dot(-1)([x, y]), L.Dot((2, 1), normalize=True)([x, z]), L.Dot(1)([z, z]), L.Dot(1)([x, y])]
        return [*merged, *dots, L.Subtract()([x, y]), L.Concatenate(1)([x, y, L.RepeatVector(2)(z)])]

    assert_matches_keras(build_model(keras, build, *arrays), *arrays)


def test_masks_through_merges(keras, assert_matches_keras):
    L, arrays = keras.layers, (TOKENS, TOKENS[:, ::-1].copy() + np.int32([0, 0, 1, 0, 0]))

    def build(s, t):
        x, y = (L.Embedding(8, 3, mask_zero=True)(tokens) for tokens in (s, t))
        unmasked = L.Embedding(8, 3)(t)
        kinds = (L.Add, L.Multiply, L.Maximum, L.Concatenate)
        merged = [kind()([x, other]) for kind in kinds for other in (y, unmasked)] + [L.Concatenate(1)([x, y])]
        propagated = [L.Dense(2)(x), L.Dropout(0.1)(x), L.LayerNormalization()(x), L.TimeDistributed(L.Dense(2))(x)]
        summaries = [L.SimpleRNN(2, unroll=True)(z) for z in merged + propagated]
        return [*merged, *summaries, L.GlobalAveragePooling1D()(x)]

    assert_matches_keras(build_model(keras, build, *arrays), *arrays, suffixes=[".keras"])


def test_attention(keras, assert_matches_keras):
    L, arrays = keras.layers, (floats(2, 3, 4), floats(2, 5, 4), integers(2, 3, 5, high=2, dtype=bool))

    def build(q, v, allowed):
        results = [
            L.MultiHeadAttention(2, 3, 5)(q, v, attention_mask=allowed),
            L.MultiHeadAttention(2, 3, use_bias=False, output_shape=(2, 3))(q, q, use_causal_mask=True),
            *L.MultiHeadAttention(1, 2, dropout=0.1)(query=q, value=v, key=L.ELU()(v), return_attention_scores=True)[:],
            L.Attention(use_scale=True)([q, v]),
            L.Attention(use_scale=True, score_mode="concat")([q, q], use_causal_mask=True),
            *L.AdditiveAttention()([q, v, L.ELU()(v)], return_attention_scores=True),
        ]
        if is_keras3(keras):
            results.append(L.GroupQueryAttention(3, 4, 2, use_gate=True)(q, v))
            results.append(L.MultiHeadAttention(2, 3, sliding_window=2)(v, v))
        return results

    assert_matches_keras(build_model(keras, build, *arrays), *arrays, suffixes=[".h5", ".keras"])


def test_attention_over_images(keras, assert_matches_keras):
    L, x = keras.layers, floats(2, 3, 4, 2)

    def build(x):
        return [L.MultiHeadAttention(2, 3, attention_axes=axes)(x, x) for axes in (None, (2,))]

    assert_matches_keras(build_model(keras, build, x), x, suffixes=[".keras"])


def test_masked_attention_of_any_length(keras, assert_matches_keras):
    L = keras.layers

    def build(tokens):
        x = L.Embedding(8, 4, mask_zero=True)(tokens)
        y = L.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
        second = L.LayerNormalization()(L.Add()([x, y]))
        stacked = L.MultiHeadAttention(2, 2)(second, second)
        return [
            y,
            stacked,
            L.MultiHeadAttention(2, 2, dropout=0.1)(x, x),
            L.Attention()([x, x]),
            L.GlobalAveragePooling1D()(y),
        ]

    assert_matches_keras(
        build_model(keras, build, TOKENS, shapes=[(None,)]),
        TOKENS,
        extra_inputs=[(TOKENS[:1, :4],)],
        suffixes=[".keras"],
    )


def test_recurrent_layers_of_any_length(keras, assert_matches_keras):
    L, x = keras.layers, floats(2, 4, 3)

    def build(x):
        return [
            *L.LSTM(2, return_sequences=True, return_state=True)(x),
            L.GRU(2, reset_after=False, recurrent_activation="hard_sigmoid", go_backwards=True, return_sequences=True)(
                x
            ),
            L.GRU(3, use_bias=False)(x),
            L.SimpleRNN(2, "relu")(x),
            L.RNN([L.LSTMCell(2), L.GRUCell(3)], return_sequences=True)(x),
            *L.Bidirectional(L.GRU(2, return_sequences=True, return_state=True), "ave")(x),
            *L.Bidirectional(L.SimpleRNN(2), None, backward_layer=L.SimpleRNN(3, go_backwards=True))(x),
        ]

    result = assert_matches_keras(
        build_model(keras, build, x, shapes=[(None, 3)]), x, extra_inputs=[(floats(1, 6, 3),)]
    )
    assert result.signatures["serving_default"].inputs[0].shape == [-1, -1, 3]


def test_masked_recurrent_layers(keras, assert_matches_keras):
    L, state = keras.layers, floats(3, 2)

    def build(tokens, state):
        x = L.Embedding(8, 3, mask_zero=True)(tokens)
        return [
            L.GRU(2)(L.LSTM(2, return_sequences=True)(x)),
            L.GRU(2, return_sequences=True, go_backwards=True)(x),
            *L.LSTM(2, return_sequences=True, return_state=True)(x, initial_state=[state, L.ELU()(state)]),
            L.SimpleRNN(2, zero_output_for_mask=True)(x),
            L.Bidirectional(L.LSTM(2, return_sequences=True))(x),
            L.Bidirectional(L.GRU(2), "mul")(x, initial_state=[state, L.ELU()(state)]),
            L.GRU(2)(L.Masking()(L.Reshape((5, 1))(L.Rescaling(0.5)(tokens)))),
        ]

    assert_matches_keras(build_model(keras, build, TOKENS, state), TOKENS, state, suffixes=[".keras"])


def test_convolutional_lstm(keras, assert_matches_keras):
    L, x = keras.layers, floats(2, 3, 5, 4, 2)
    layers = [L.ConvLSTM2D(2, 3, padding="same", return_sequences=True), L.ConvLSTM2D(3, 2, 2, go_backwards=True)]
    assert_matches_keras(build_parallel_model(keras, layers, x), x)


def test_image_preprocessing(keras, assert_matches_keras):
    L, x = keras.layers, floats(2, 7, 10, 3)
    layers = [L.Resizing(4, 5), L.Resizing(5, 5, "nearest", crop_to_aspect_ratio=True), L.Resizing(9, 3, "lanczos3")]
    layers += [L.CenterCrop(4, 5), L.CenterCrop(9, 6), L.Rescaling([0.5, 2, 3], -1), L.RandomFlip(), L.RandomZoom(0.2)]
    layers += [
        L.Normalization(),
        L.Normalization(None),
        L.Normalization(mean=[1, 2, 3], variance=[1, 4, 9], invert=True),
    ]
    if is_keras3(keras):
        layers += [L.Resizing(6, 6, pad_to_aspect_ratio=True, fill_value=1), L.Resizing(3, 4, antialias=True)]
        layers += [L.Pipeline([L.Rescaling(2), L.RandomHue(0.2)])]
    else:
        layers += [L.RandomCrop(4, 4)]
    assert_matches_keras(build_parallel_model(keras, layers, x), x, suffixes=[".keras"])


def test_resizing_uint8(keras, assert_matches_keras):
    x = integers(1, 5, 6, 3, high=256, dtype=np.uint8)
    assert_matches_keras(
        build_parallel_model(keras, [keras.layers.Resizing(7, 4), keras.layers.Rescaling(1 / 255)], x), x
    )


def test_categorical_preprocessing(keras, assert_matches_keras):
    L, arrays = keras.layers, (floats(3, 4), TOKENS, TOKENS[:, :1])

    def build(x, tokens, token):
        bins = [L.Discretization([-1.0, 0.0, 0.5], output_mode=mode)(x) for mode in ("int", "multi_hot", "count")]
        counts = [L.CategoryEncoding(7, mode)(tokens) for mode in ("multi_hot", "count")]
        return [*bins, *counts, L.CategoryEncoding(7, "one_hot")(token)]

    assert_matches_keras(build_model(keras, build, *arrays), *arrays, suffixes=[".keras"])


def test_integer_lookup(keras, assert_matches_keras):
    lookup, tokens = keras.layers.IntegerLookup, np.int64([[7, 0, -3, 40], [5, 7, 2, 1]])
    (adapted := lookup(mask_token=0)).adapt(np.int64([40, 5, 5, 7, 7, 7]))
    layers = [adapted, lookup(vocabulary=[40, 5, 7], num_oov_indices=3), lookup(vocabulary=[40, 5], invert=True)]
    layers += [lookup(vocabulary=[7, 2], mask_token=0, output_mode="count")]
    layers += [lookup(6, vocabulary=[5, 40], output_mode="multi_hot", pad_to_max_tokens=True)]
    assert_matches_keras(build_parallel_model(keras, layers, tokens), tokens, suffixes=[".keras"])


def test_a_float32_head_on_mixed_precision(keras, assert_matches_keras):
    L, x = keras.layers, floats(2, 3)
    model = build_model(
        keras, lambda x: L.Activation("linear", dtype="float32")(L.Dense(4, dtype="mixed_bfloat16")(x)), x
    )
    assert_matches_keras(model, x, tolerance=5e-2)


@pytest.mark.parametrize("policy", ["mixed_float16", "float64"])
def test_other_precisions_keep_the_interface(keras, assert_matches_keras, policy):
    x = floats(2, 3)
    model = build_model(keras, lambda x: keras.layers.Dense(2, dtype=policy)(keras.layers.Dense(4, dtype=policy)(x)), x)
    assert "float32" in assert_matches_keras(model, x, tolerance=5e-3, allow_float64_narrowing=True).warnings[0]


def test_layers_that_keep_integers(keras, assert_matches_keras):
    L = keras.layers

    def build(levels, counts):
        layers = [L.ReLU(), L.ReLU(5, 0, 2), L.Activation("relu6"), L.GlobalMaxPooling1D(), L.GlobalAveragePooling1D()]
        results = [layer(x) for layer in layers for x in (levels, counts)]
        return [*results, L.MaxPooling1D()(levels), L.Masking(3)(counts), L.Dot(1)([counts, counts])]

    arrays = integers(2, 6, 2, high=40, dtype=np.uint8), integers(2, 6, 2, low=-9)
    assert_matches_keras(build_model(keras, build, *arrays), *arrays)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("ReLU", [2.5]), ("LayerNormalization", []), ("RMSNormalization", []), ("GroupNormalization", [1])],
)
def test_rejects_integers_that_keras_would_truncate(assert_matches_keras, kind, arguments):
    import keras

    x = integers(2, 6, 2)
    with pytest.raises(batchconv.ConversionError, match="for int32 input, Keras truncates"):
        assert_matches_keras(build_model(keras, getattr(keras.layers, kind)(*arguments), x), x)
