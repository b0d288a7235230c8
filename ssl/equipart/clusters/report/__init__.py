"""`report.html`: the clusters as one page that needs no network."""
