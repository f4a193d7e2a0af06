"""The clustering methods, with cleansing and validation."""
