type: folder
