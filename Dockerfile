# This image has not been built or run. PyPI's torch brings its own CUDA libraries, so the host needs only a driver.
FROM python:3.12-slim

# The compiler stays in the image: Triton builds its launchers at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir "/src[serve,vision]" && rm -rf /src && useradd --create-home --uid 1000 unmask

USER 1000
ENV HF_HUB_DISABLE_TELEMETRY=1
EXPOSE 8000
# It listens beyond loopback, so it starts only with UNMASK_API_KEY set, or with --no-api-key.
ENTRYPOINT ["unmask", "serve", "--host", "0.0.0.0"]
