"""Numba's compiler for the CPU, less the passes that our scalar code has no use for."""

from typing import Any

from reprosum._core.numba_internals import CompilerBase, DefaultPassBuilder

# Together they take a fifth of the time.
_IDLE = {
    *("with_lifting", "inline_closure_likes", "rewrite_semantic_constants", "dead_branch_prune"),
    *("Rewrite dynamic raises", "make_function_op_code_to_jit_function", "inline_inlinables"),
    *("find_literally", "literal_unroll", "LiteralPropagation", "inline_overloads"),
    *("nopython_rewrites", "nopython_supported_feature_validation"),
}


class LeanCompiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes[:] = [each for each in pipeline.passes if each[0].name() not in _IDLE]
        pipeline.finalize()
        return [pipeline]


CPU_OPTIONS = {"pipeline_class": LeanCompiler, "no_cfunc_wrapper": True}
