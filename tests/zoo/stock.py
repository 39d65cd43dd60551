"""Every family of Keras's own layers, losses and optimizers."""

import keras
import numpy as np
from keras import layers, losses, ops, optimizers

from tests.zoo.pattern import PATTERNS, TOKENS, Pattern, X, Y, compiled, graph, integers, normal, pattern, sgd, stack


@pattern
def dense_and_activations():
    acts = [
        layers.PReLU(),
        layers.LeakyReLU(),
        layers.ELU(),
        layers.ReLU(6),
        layers.Activation("gelu"),
        layers.Softmax(),
    ]
    return Pattern(stack((6,), layers.EinsumDense("ab,bc->ac", 5, bias_axes="c"), *acts, layers.Identity()))


@pattern
def convolutions_1d():
    middle = [layers.ZeroPadding1D(), layers.Conv1D(3, 3, padding="causal", dilation_rate=2), layers.MaxPooling1D()]
    middle += [layers.SeparableConv1D(3, 2), layers.Conv1DTranspose(2, 2), layers.UpSampling1D(), layers.Cropping1D()]
    return Pattern(stack((None, 2), *middle, layers.GlobalAveragePooling1D()), normal(9, 2))


@pattern
def convolutions_2d():
    middle = [layers.Conv2D(4, 2, groups=1), layers.DepthwiseConv2D(2), layers.AveragePooling2D(2)]
    middle += [layers.Conv2DTranspose(2, 2), layers.UpSampling2D(interpolation="bilinear"), layers.Cropping2D(1)]
    return Pattern(stack((None, None, 2), *middle, layers.GlobalMaxPooling2D()), normal(7, 8, 2))


@pattern
def convolutions_3d_and_reshaping():
    middle = [layers.Conv3D(2, 2), layers.MaxPooling3D(), layers.Reshape((2, 2)), layers.Permute((2, 1))]
    return Pattern(
        stack((3, 3, 5, 1), *middle, layers.Flatten(), layers.RepeatVector(2), layers.Flatten()), normal(3, 3, 5, 1)
    )


@pattern
def text_cnn_with_a_wide_kernel():
    middle = [layers.Embedding(9, 4), layers.Conv1D(2, 5), layers.GlobalMaxPooling1D()]
    return Pattern(stack((None,), *middle, dtype="int32"), integers(1, 9, 10))


@pattern
def recurrent_layers_with_a_mask():
    both = layers.Bidirectional(layers.GRU(2, return_sequences=True))
    middle = [layers.Embedding(9, 3, mask_zero=True), both, layers.TimeDistributed(layers.Dense(3)), layers.LSTM(3)]
    return Pattern(stack((6,), *middle, dtype="int32"), TOKENS)


@pattern
def stacked_cells_and_convlstm():
    cells = layers.RNN([layers.SimpleRNNCell(3), layers.LSTMCell(2)])
    middle = [layers.ConvLSTM1D(2, 2, return_sequences=True), layers.Reshape((3, -1)), layers.Masking(), cells]
    return Pattern(stack((3, 4, 1), *middle), normal(3, 4, 1))


@pattern
def attention():
    inputs = keras.Input((4, 4))
    hidden = layers.MultiHeadAttention(2, 2)(inputs, inputs, use_causal_mask=True)
    hidden = layers.GroupQueryAttention(2, 2, 1)(hidden, inputs)
    hidden = layers.AdditiveAttention()([layers.Attention(use_scale=True)([hidden, inputs]), inputs])
    return Pattern(graph(inputs, layers.Flatten()(hidden)), normal(4, 4))


@pattern
def normalizations_of_a_row():
    kinds = [
        layers.LayerNormalization(),
        layers.GroupNormalization(2),
        layers.RMSNormalization(),
        layers.UnitNormalization(),
    ]
    return Pattern(stack((6,), layers.Dense(6), *kinds))


@pattern
def merging_and_operations():
    inputs = keras.Input((6,))
    pair = [layers.Dense(4)(inputs), ops.tanh(layers.Dense(4)(inputs)) * 2]
    kinds = [layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum]
    return Pattern(graph(inputs, layers.Concatenate()([layers.Dot(1)(pair), *(kind()(pair) for kind in kinds)]) / 4))


@pattern
def regularizers_and_constraints():
    dense = layers.Dense(5, kernel_regularizer="l1", activity_regularizer="l2", bias_constraint="non_neg")
    return Pattern(stack((6,), dense, layers.ActivityRegularization(l2=0.01)))


@pattern
def random_layers_that_are_switched_off():
    middle = [layers.Dropout(0.0), layers.GaussianNoise(0.0), layers.GaussianDropout(0.0), layers.SpatialDropout1D(0.0)]
    return Pattern(stack((3, 2), layers.Dense(2), *middle, layers.Flatten()), normal(3, 2))


@pattern
def frozen_batch_normalization():
    return Pattern(stack((6,), layers.Dense(4), layers.BatchNormalization(trainable=False)))


@pattern
def spectral_normalization():
    return Pattern(stack((6,), layers.SpectralNormalization(layers.Dense(5)), optimizer=sgd(momentum=0.9)))


@pattern
def spectral_normalization_with_a_summed_loss():
    loss = losses.SparseCategoricalCrossentropy(reduction="sum")
    return Pattern(stack((6,), layers.SpectralNormalization(layers.Dense(5)), loss=loss, optimizer=sgd(0.02)))


@pattern
def float8():
    dense = layers.Dense(4, use_bias=False)  # whose gradient each worker would round to bfloat16
    model = keras.Sequential([keras.Input((6,)), dense, layers.Dense(3, "softmax")])
    dense.quantize("float8")
    return Pattern(compiled(model), tolerance=1e-3, has_steps=True)


@pattern
def int8_with_lora():
    dense = layers.Dense(4)
    model = keras.Sequential([keras.Input((6,)), dense, layers.Dense(3, "softmax")])
    dense.quantize("int8")
    dense.enable_lora(2)
    return Pattern(compiled(model))


@pattern
def lora():
    model = keras.Sequential(
        [keras.Input((6,), dtype="int32"), layers.Embedding(9, 4), layers.Flatten(), layers.Dense(3, "softmax")]
    )
    for layer in model.layers[::2]:
        layer.enable_lora(2)
    return Pattern(compiled(model, optimizer=sgd(1.0)), TOKENS)


@pattern
def mixed_precision():
    optimizer = optimizers.LossScaleOptimizer(sgd(), initial_scale=256.0)
    middle = [layers.Dense(5, dtype="mixed_float16"), layers.Dense(5, dtype="mixed_bfloat16")]
    return Pattern(stack((6,), *middle, optimizer=optimizer), tolerance=1e-2)


@pattern
def numeric_preprocessing():
    scale, bins = layers.Normalization(), layers.Discretization([-0.7, 0.0, 0.7])
    scale.adapt(X * 2 + 1)
    return Pattern(stack((6,), layers.Rescaling(0.5), scale, bins, layers.CategoryEncoding(4, "count")))


@pattern
def image_preprocessing():
    middle = [layers.Resizing(6, 6), layers.CenterCrop(4, 4), layers.Pipeline([layers.Rescaling(1 / 255)])]
    return Pattern(
        stack((5, 7, 3), *middle, layers.Conv2D(2, 2), layers.Flatten()), integers(0, 256, 5, 7, 3).astype("f4")
    )


@pattern
def audio_preprocessing():
    spectrum = layers.STFTSpectrogram("magnitude", frame_length=8, frame_step=4, window=None, trainable=True)
    return Pattern(stack((16, 1), spectrum, layers.Flatten()), normal(16, 1), tolerance=1e-4)


def heads(kinds, activation, label):
    """An output for each loss."""
    inputs = keras.Input((6,))
    hidden = layers.Dense(4, "tanh")(inputs)
    model = keras.Model(inputs, [layers.Dense(3, activation)(hidden) for _ in kinds])
    return Pattern(compiled(model, kinds, sgd(0.02)), X, [label] * len(kinds))


@pattern
def regression_losses():
    kinds = ["mse", "mae", "mape", "msle", losses.Huber(0.5), losses.LogCosh(), losses.CosineSimilarity(), "poisson"]
    return heads(kinds, "softplus", np.abs(X[:, :3]) + 50)


@pattern
def probabilistic_and_hinge_losses():
    smooth, focal = losses.CategoricalCrossentropy(label_smoothing=0.1), losses.CategoricalFocalCrossentropy()
    kinds = [smooth, focal, "binary_crossentropy", losses.BinaryFocalCrossentropy(), "kld", "hinge", "squared_hinge"]
    return heads([*kinds, "categorical_hinge"], "softmax", np.eye(3, dtype="float32")[Y])


@pattern
def ctc():
    model = keras.Sequential([keras.Input((8, 2)), layers.Dense(4)])
    return Pattern(compiled(model, losses.CTC(), sgd(0.02)), normal(8, 2), integers(1, 4, 3))


def segmenting(loss, **options):
    model = keras.Sequential([keras.Input((None, None, 2)), layers.Conv2D(1, 1, activation="sigmoid")])
    return Pattern(compiled(model, loss), normal(3, 4, 2), integers(0, 2, 3, 4, 1).astype("float32"), **options)


@pattern
def dice_of_each_image():
    return segmenting(losses.Dice(axis=(1, 2, 3)))


@pattern
def dice_of_the_batch():
    return segmenting(losses.Dice())


@pattern
def circle():
    model = keras.Sequential([keras.Input((6,)), layers.Dense(3), layers.UnitNormalization()])
    labels = np.arange(len(X)) % 2
    return Pattern(compiled(model, losses.Circle(gamma=2.0)), X, labels)


def optimizing(name):
    def make():
        schedule = optimizers.schedules.CosineDecay(0.0, 8, warmup_target=0.02, warmup_steps=2)
        rate = {"Adadelta": 1.0, "SGD": schedule, "AdamW": schedule}.get(name, 0.02)
        model = stack((6,), layers.Dense(4, "tanh"), optimizer=getattr(optimizers, name)(rate))
        model.optimizer.build(model.trainable_weights)  # built inside `fit`, ScheduleFreeAdamW loses its first state
        return Pattern(model)

    return make


for name, kind in vars(optimizers).items():
    if isinstance(kind, type) and issubclass(kind, keras.Optimizer) and not name.endswith("Optimizer"):
        PATTERNS[f"optimizer_{name}"] = optimizing(name)
