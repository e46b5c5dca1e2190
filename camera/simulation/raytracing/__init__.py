"""Ray-traced training images: chains as triangle meshes, with physical lighting and occlusion."""
