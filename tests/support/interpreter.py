"""Makes Triton's interpreter several times quicker, without changing what it computes."""


def patch_once_per_launch():
    """The interpreter patches triton.language anew at every call of a jitted function, such as tl.sum.

    That takes a millisecond or two, and within one launch only the first time for each module has any effect.
    """
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
    if patch.__module__ == __name__:
        return

    def patch_if_new(function):
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return patch(function)

    def launch_afresh(self, *args, **keywords):
        patched.clear()
        return launch(self, *args, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
