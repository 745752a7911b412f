"""Filtering EXIF, XMP and IPTC for an upright, marked copy.

Metadata that still applies is kept byte for byte. Anything that shows the unmarked image is
dropped, and so is the location unless the caller keeps it.
"""
