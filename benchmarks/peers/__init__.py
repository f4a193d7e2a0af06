"""What bigtx is measured against."""
