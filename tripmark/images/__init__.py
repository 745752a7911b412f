"""Decoding, encoding, converting, comparing and distorting images."""
