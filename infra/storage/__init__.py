"""Local directories and S3 behind one interface: atomic files, Parquet tables, locks and downloads."""
