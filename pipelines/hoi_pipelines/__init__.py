"""Thin Ray and MLflow layers over hoi_core."""

from hoi_pipelines.cluster.session import configure

configure()
