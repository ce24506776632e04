"""Readers for CSV files, workbooks and R dumps, which may have titles, totals and notes around the data."""
