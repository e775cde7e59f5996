"""The research pipeline from a vendor's files to Qlib: landing, bronze, silver and gold."""

from ingest.pipeline.run import PipelineReport, run_pipeline

__all__ = ["PipelineReport", "run_pipeline"]
