"""The networks, in torch. As in torchvision, the centre of pixel `i` is at `i + 0.5`."""
