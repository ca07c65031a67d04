"""Thin Ray and MLflow layers over hoi_core."""

from hoi_pipelines.runtime import configure

configure()
