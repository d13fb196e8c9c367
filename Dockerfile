# vLLM's official server image, with the plugin. It takes the same arguments as that image.
# Callers outside the container get dense rows and hidden states only if it is run with --api-key,
# or with the setting allowed_views. See docs/http.md.
ARG VLLM_VERSION=0.36.0

FROM vllm/vllm-openai:v${VLLM_VERSION} AS build
# The image already has a C++ compiler, for the kernels that vLLM compiles as it runs.
COPY . /source
RUN uv build --wheel --python python3 --out-dir /wheels /source
RUN cp /source/requirements-client.txt /wheels

FROM vllm/vllm-openai:v${VLLM_VERSION}
COPY --from=build /wheels /wheels
# The image's own builds of torch and the rest must stay, so nothing is resolved. The list adds the
# few packages that we need and vLLM does not, such as orjson.
RUN uv pip install --system --python python3 --no-deps --compile-bytecode -r /wheels/requirements-client.txt /wheels/*.whl
RUN vllm-logits doctor
