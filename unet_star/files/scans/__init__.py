"""Images in: file formats, preprocessing and geometry."""
