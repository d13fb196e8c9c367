"""Removes needless work from Triton's interpreter, which runs our kernels when there is no GPU."""

import dataclasses
import functools


@functools.cache
def speed_up():
    """Makes interpreted kernels about three times as fast, with the same results."""
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    # Triton patches all of `triton.language` again whenever a kernel calls another jit function.
    # Once in each launch is enough for each module that defines such functions.
    def patch_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)

    def launch_unpatched(*args, **kwargs):
        patched_modules.clear()
        try:
            return launch(*args, **kwargs)
        finally:
            patched_modules.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_unpatched

    # Triton repeats each integer operation in 64 bits to detect overflow, but looks at the result
    # only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
