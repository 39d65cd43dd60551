"""The installed libraries have every private name that an `internals.py` uses."""

import ast
import re
from importlib import import_module

import keras
import pytest

from distkeras.model.keras_names import KNOWN_TO_WORK, PRIVATE_NAMES, missing_names
from tests.support import BACKEND, ROOT, run_python

pytestmark = pytest.mark.contract

# Like `PRIVATE_NAMES`, for the other libraries.
OF_BACKENDS = {
    "tensorflow": {
        "tensorflow.python.eager.polymorphic_function.atomic_function": "InterpolateRuntimeError",
        "tensorflow.python.eager.polymorphic_function.atomic_function:AtomicFunction": "_bound_context",
        "tensorflow.python.eager.polymorphic_function.concrete_function:ConcreteFunction": "_call_flat "
        "_inference_function",
        "tensorflow.python.eager.polymorphic_function.polymorphic_function:Function": "_autograph _jit_compile "
        "_reduce_retracing",
        "tensorflow.python.framework.config": "disable_op_determinism is_op_determinism_enabled",
        "tensorflow.python.framework.ops:EagerTensor": "_numpy",
        "tensorflow.python.framework.ops:Operation": "_add_control_input",
        "tensorflow.python.framework.random_seed": "get_seed",
        "tensorflow.python.autograph.core": "config",
        "tensorflow.python.autograph.core.config": "CONVERSION_RULES DoNotConvert",
        "tensorflow.python.ops": "gen_random_ops gen_stateful_random_ops gen_stateless_random_ops "
        "gen_stateless_random_ops_v2",
        "tensorflow.python.ops.resource_variable_ops": "BaseResourceVariable",
        "tensorflow.python.ops.resource_variable_ops:BaseResourceVariable": "_handle _unique_id",
        "tensorflow:__internal__": "get_enclosing_xla_context",
        "tensorflow.python.trackable.base:Trackable": "_self_unconditional_dependency_names",
        "tensorflow.python.trackable.data_structures": "ListWrapper _DictWrapper _TupleWrapper "
        "sticky_attribute_assignment",
        "tensorflow.python.trackable.resource:TrackableResource": "_resource_handle_value _self_destruction_context",
        "tensorflow:data.Dataset": "_functions _inputs",
        "tensorflow:lookup.StaticHashTable": "_default_value",
    },
    "jax": {
        "jax._src.core": "eval_jaxpr jaxprs_in_params join_effects trace_ctx",
        "jax._src.core:Tracer": "_trace",
        "jax._src.xla_bridge": "backends_are_initialized",
        "keras:Model": "_get_jax_state _purge_model_variables",
    },
    "torch": {"torch:Tensor": "_post_accumulate_grad_hooks _version"},
}
OF_OTHERS = {
    "pyspark:Broadcast": "_jbroadcast _path",
    "py4j.java_gateway:GatewayClient": "_get_connection _give_back_connection",
    "py4j.java_gateway:JavaGateway": "_gateway_client",
    "pyspark:SparkContext": "_gateway _jsc _jvm",
    "pyspark.cloudpickle:Pickler": "_dynamic_function_reduce",
    "pyspark.ml.param:Params": "_dummy _resetUid _set _setDefault",
    "redis:Connection": "_sock",
    "redis:SSLConnection": "_wrap_socket_with_ssl",
    "redis.connection": "DefaultParser",
    "redis.connection:DefaultParser": "EXCEPTION_CLASSES parse_error",
}
# Ours, those of Python's named tuples, and those that the code does without where a release lacks them.
NOT_NEEDED = {"_distkeras_former_key", "_distkeras_owner", "_distkeras_tracked", "_self_", "_fields", "_replace"}
NOT_NEEDED |= {"_compiled_trainable_state", "_enforce_jax_state_sharding", "_exclude_from_weight_decay_cache"}
NOT_NEEDED |= {"_model", "_modules", "_name", "_torch_params"}


def of_spark():
    """Where they are, and which of them are used, depends on the release."""
    import pyspark
    from pyspark.cloudpickle import Pickler

    release = tuple(map(int, pyspark.__version__.split(".")[:2]))
    frame = "pyspark.sql.classic.dataframe:DataFrame" if release >= (4, 0) else "pyspark.sql:DataFrame"
    names = {Pickler.__module__: "_class_setstate _dynamic_class_reduce", frame: "_collect_as_arrow _jdf _sc"}
    if release < (4, 1):
        names["pyspark.sql.pandas.serializers:ArrowStreamPandasUDFSerializer"] = "arrow_to_pandas _create_struct_array"
    return names


# These are used only on Spark before 4.1 or through Spark Connect, whose own tests run them.
OF_SOME_SESSIONS = {"_create_struct_array", "_explain_string", "_plan"}
# MLflow is optional, so its own tests run these.
OF_MLFLOW = {"_active_run_stack", "_last_active_run_id", "_last_logged_model_id"}


def private_names(path):
    """What a file imports from private modules, takes from them, or names with a leading underscore."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    private = [node for node in imports if re.match(r"keras\.src|jax\._src|tensorflow\.python", node.module)]
    imported = {alias.name for node in private for alias in node.names}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    taken = {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id in imported}
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    texts += [node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg]
    texts += [node.attr for node in attributes]
    return imported | taken | {text for text in texts if re.fullmatch(r"_[A-Za-z]\w*", text)}


def test_every_private_name_resolves():
    tables = PRIVATE_NAMES, OF_OTHERS, of_spark(), *OF_BACKENDS.values()
    listed = {name for table in tables for pair in table.items() for name in re.findall(r"\w+", " ".join(pair))}
    files = sorted(ROOT.glob("distkeras/**/internals.py"))
    assert len(files) > 5
    unlisted = {str(path): private_names(path) - listed - NOT_NEEDED - OF_SOME_SESSIONS - OF_MLFLOW for path in files}
    assert {path: names for path, names in unlisted.items() if names} == {}

    for table in PRIVATE_NAMES, OF_OTHERS, of_spark(), OF_BACKENDS[BACKEND]:
        assert missing_names(table) == []
    for path in files:
        if path.parent.parent.name != "backends" or path.parent.name == BACKEND:
            import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))


def test_what_counts_as_missing():
    wanted = {"keras:Layer": "_losses _gains build", "keras:Sheet": "_losses", "keras.src.nowhere": "name"}
    assert missing_names(wanted) == ["keras.Layer._gains", "keras.Sheet", "keras.src.nowhere"]


def test_a_keras_that_lacks_a_name_gives_one_error_before_any_job(tmp_path):
    code = """
        import keras
        from keras.src.backend.common import stateless_scope
        from pyspark.sql import DataFrame

        import distkeras
        from distkeras.evaluators import ModelEvaluator
        from distkeras.ml import KerasModel
        from distkeras.predictors import ModelPredictor

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        del stateless_scope.in_stateless_scope
        rows = object.__new__(DataFrame)  # which can run no job
        adapt = lambda _: distkeras.adapt({"x": keras.layers.Normalization()}, rows)
        for call in distkeras.Trainer, ModelPredictor, ModelEvaluator, KerasModel, adapt:
            try:
                call(model)
            except distkeras.DistKerasError as error:
                print(error)
    """
    lines = run_python(code, cwd=tmp_path).splitlines()
    assert len(lines) == 5
    (message,) = set(lines)
    assert f"Keras {keras.__version__}, which lacks keras.src.backend.common.stateless_scope.in_stateless" in message
    assert "Keras {} to {} are known to work".format(*KNOWN_TO_WORK) in message
