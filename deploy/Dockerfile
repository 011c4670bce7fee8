# The sidecar: no torch. From the repository's root:
#   docker build --file deploy/Dockerfile --tag tokensieve:0.2.0 .
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml requirements.txt README.md ./
COPY proxy proxy
COPY parsers parsers
COPY engine_adapter engine_adapter
RUN python -m venv /opt/tokensieve
RUN /opt/tokensieve/bin/pip install --no-cache-dir --constraint requirements.txt '.[otel]'

FROM python:3.11-slim
COPY --from=build /opt/tokensieve /opt/tokensieve
ENV PATH=/opt/tokensieve/bin:$PATH HOME=/tmp TOKENSIEVE_HOST=0.0.0.0
USER 2000:0
EXPOSE 8080
ENTRYPOINT ["tokensieve"]
CMD ["serve"]
