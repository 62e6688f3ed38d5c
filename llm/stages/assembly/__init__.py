"""What the stage `assemble` puts into a file beside the graphs, and checks of them."""
