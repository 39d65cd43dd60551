"""The private names of Keras that the `internals.py` files need, and the check that the installed Keras has them.

A name that only some releases of Keras have is read with a default where it is used, and is not listed here.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any

from distkeras.errors import ModelError

KNOWN_TO_WORK = "3.9", "3.16"  # the oldest and the newest release

# Each module or class, and the names in it. For a class they may also be attributes that its instances are given.
PRIVATE_NAMES = {
    "keras:KerasTensor": "_dtype",
    "keras:Layer": "_build_shapes_dict _call_has_training_arg _flatten_layers _layers _loss_ids _losses "
    "_losses_override _non_trainable_variables _post_build _tracker _trainable _trainable_variables",
    "keras.metrics:Accuracy": "_direction",
    "keras:Metric": "_metrics",
    "keras:Model": "_compile_config _compile_loss _compile_metrics _compute_loss _eval_epoch_iterator _initial_epoch "
    "_loss_tracker _resolve_auto_jit_compile _symbolic_build",
    "keras:Operation": "_inbound_nodes _outbound_nodes",
    "keras:Optimizer": "_backend_update_step _exclude_from_weight_decay "
    "_exclude_from_weight_decay_pattern _get_current_learning_rate "
    "_get_variable_index _iterations _learning_rate _tracker _trainable_variables _trainable_variables_indices "
    "_var_key _variables",
    "keras:Sequential": "_functional",
    "keras:Variable": "_direct_assign _path _shape _value",
    "keras.initializers:RandomNormal": "_init_seed",
    "keras.layers:BatchNormalization": "_moments _reduction_axes",
    "keras.layers:Normalization": "_build_input_shape",
    "keras.layers:TextVectorization": "_lookup_layer _preprocess",
    "keras.optimizers:Adam": "_momentums _velocities",
    "keras.utils:FeatureSpace": "_is_adapted _list_adaptable_preprocessors _sublayers_built",
    "keras.src.backend": "compute_output_spec",
    "keras.src.backend.common.global_state": "get_global_attribute set_global_attribute",
    "keras.src.backend.common.masking": "get_keras_mask set_keras_mask",
    "keras.src.backend.common.stateless_scope": "in_stateless_scope",
    "keras.src.layers.preprocessing.index_lookup:IndexLookup": "_frozen_vocab_size _has_input_vocabulary "
    "_inverse_document_frequency _token_start_index finalize_state idf_weights idf_weights_const input_idf_weights "
    "input_vocabulary lookup_table num_documents reset_state token_counts token_document_counts vocabulary_dtype",
    "keras.src.models.functional": "Functional",
    "keras.src.models.functional:Functional": "_convert_inputs_to_tensors",
    "keras.src.models.model": "inject_functional_model_class",
    "keras.src.ops.function": "make_node_key",
    "keras.src.ops.function:Function": "_inputs_struct _nodes _nodes_by_depth _outputs_struct",
    "keras.src.ops.node": "Node",
    "keras.src.ops.node:Node": "_keras_history",
    "keras.src.random.seed_generator": "global_seed_generator make_default_seed python_random",
    "keras.src.saving.keras_saveable": "KerasSaveable",
    "keras.src.trainers.compile_utils": "CompileMetrics",
    "keras.src.trainers.compile_utils:CompileLoss": "_flat_losses",
    "keras.src.utils.backend_utils": "DynamicBackend",
    "keras.src.utils.tracking": "DotNotTrackScope TrackedDict TrackedList TrackedSet",
    "keras.src.utils.tracking:Tracker": "config locked stored_ids",
}


@cache
def check_keras() -> None:
    """Raise if the installed Keras lacks a private name. Each `internals.py` of Keras calls this as it is imported."""
    import keras

    if missing := missing_names(PRIVATE_NAMES):
        oldest, newest = KNOWN_TO_WORK
        raise ModelError(
            f"distkeras cannot run on Keras {keras.__version__}, which lacks {', '.join(missing[:3])}"
            f"{' and more' if missing[3:] else ''}. Keras {oldest} to {newest} are known to work. Install one on the "
            f'driver and the executors, as with `pip install "keras=={newest}.*"`, or upgrade distkeras.'
        )


def missing_names(wanted: Mapping[str, str]) -> list[str]:
    """The full names of those in a table like `PRIVATE_NAMES` that cannot be found."""
    missing = []
    for path, names in wanted.items():
        try:
            owner = resolve_name(path)
        except (AttributeError, ImportError):
            missing.append(path.replace(":", "."))
            continue
        found = {*dir(owner), *_names_in_methods(owner)}
        missing += [f"{path.replace(':', '.')}.{name}" for name in names.split() if name not in found]
    return missing


def _names_in_methods(owner: Any) -> list[str]:
    """The attributes that a class's methods use. Making an instance would change Keras's names and random state."""
    members = [member for base in getattr(owner, "__mro__", ()) for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return [name for function in functions if inspect.isfunction(function) for name in function.__code__.co_names]
