"""Says so when `VLLM_PLUGINS` leaves vllm-logits out, since then none of the plugin runs.

vllm_logits.pth imports this, in that case only. It stays outside the package, which imports torch.
"""

import os
import sys


class _Notice:
    """Not a real finder: it only waits until the program loads vLLM's plugins."""

    given = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        allowed = os.environ.get("VLLM_PLUGINS", "vllm_logits")
        if name == "vllm.plugins" and not self.given and "vllm_logits" not in allowed.split(","):
            self.given = True
            print(
                f"WARNING: VLLM_PLUGINS={allowed!r} leaves out vllm-logits, so requests for logits "
                "will get none. Add vllm_logits to it, or unset it.",
                file=sys.stderr,
            )


sys.meta_path.insert(0, _Notice())
