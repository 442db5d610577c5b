"""Reports on a run or a sweep: rankings, tables, figures and one HTML page."""
