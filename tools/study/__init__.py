"""The published study: its audits, its two data files, and the tables that are made from them."""
