"""`ti.tools`: image, video and mesh files."""

from adcc.lang.library.images import VideoManager, imread, imresize, imshow, imwrite
from adcc.lang.library.out_of_scope import write_vtk
from adcc.lang.library.ply import PLYWriter

__all__ = ["PLYWriter", "VideoManager", "imread", "imresize", "imshow", "imwrite", "write_vtk"]
