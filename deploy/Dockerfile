# From the project's root: docker build -f deploy/Dockerfile -t bigtx .
FROM python:3.15-slim
COPY pyproject.toml README.md /src/
COPY bigtx /src/bigtx
RUN pip install --no-cache-dir "/src[s3]" && useradd --create-home --uid 1000 bigtx
USER 1000
ENV HOME=/home/bigtx
# These override Dask's `distributed.nanny.pre-spawn-environ`, whose default makes large arrays slow.
ENV MALLOC_TRIM_THRESHOLD_=67108864 MALLOC_MMAP_THRESHOLD_=33554432
WORKDIR /home/bigtx
# Compiles the main job's kernels into the image.
RUN bigtx demo -o /tmp/demo && rm -r /tmp/demo
CMD ["bigtx", "--help"]
