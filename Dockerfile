FROM python:3.11-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# PyTorch's own CPU build: the default one brings several GB of CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --index-url "$TORCH_INDEX" torch==2.13.0

# Dependencies before the source, so that an edit rebuilds in seconds.
WORKDIR /source
COPY pyproject.toml .
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = project['optional-dependencies']; \
print(*project['dependencies'], *extras['ckks'], *extras['hub'], *extras['lora'], sep='\n')" \
    > requirements.txt && pip install -r requirements.txt
COPY README.md LICENSE ./
COPY fedsim fedsim
COPY configs configs
COPY attacks attacks
COPY strategies strategies
COPY course course
RUN pip install --no-deps . && useradd --uid 10001 fedsim

USER 10001
WORKDIR /tmp
# Parties share the cores, so idle threads must not spin. Large arrays are given back once freed, and
# the pieces of a message are reused, as new pages for each would cost more than sending it.
ENV USER=fedsim HOME=/tmp HF_HOME=/models PYTHONUNBUFFERED=1 PYTHONSAFEPATH=1 \
    OMP_WAIT_POLICY=PASSIVE MALLOC_ARENA_MAX=2 \
    MALLOC_MMAP_THRESHOLD_=8388608 MALLOC_TRIM_THRESHOLD_=67108864
ENTRYPOINT ["python", "-m", "fedsim.cli.container"]
