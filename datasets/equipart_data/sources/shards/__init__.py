"""Images in zip files, tar shards and Parquet files, on a disk or in an object store."""
