"""Tables in files, on any of Arrow's file systems. However large, they are read and written in little memory."""

from distkeras.embeddings.files.folder import link_folder, link_segments, open_folder, write_folder
from distkeras.embeddings.files.pages import TableFileError
from distkeras.embeddings.files.segments import SEGMENT_NAME, write_segment
from distkeras.embeddings.files.table import TableFiles, compacted

__all__ = [
    "SEGMENT_NAME",
    "TableFileError",
    "TableFiles",
    "compacted",
    "link_folder",
    "link_segments",
    "open_folder",
    "write_folder",
    "write_segment",
]
