"""torchvision's ops and the steps of its detectors."""
