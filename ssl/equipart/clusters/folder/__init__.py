"""The files of a result's folder."""
