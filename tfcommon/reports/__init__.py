"""Self-contained HTML pages, whose charts and tables are also files."""
