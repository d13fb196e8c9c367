"""What we use of vLLM's internals, and how its releases differ. Every vLLM process runs this.

`seams.py` lists what we wrap or read in every release, and `versions.py` what depends on the
release. At start-up `survey.py` looks for all of it, and `patching.py` wraps it.
"""
