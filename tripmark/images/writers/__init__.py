"""One encoder for each output format. Each carries over the original file's metadata."""
