# The demo's site and crawler workers. Build it from clients/python.
ARG PYTHON_IMAGE=python:3.13-slim
FROM ${PYTHON_IMAGE}

COPY pyproject.toml README.md LICENSE /package/
COPY src /package/src
RUN python3 -m pip install --no-cache-dir "/package[scrapy]"

COPY demo/spider.py demo/website.py /demo/
WORKDIR /demo
USER 10001
ENV HOME=/tmp
