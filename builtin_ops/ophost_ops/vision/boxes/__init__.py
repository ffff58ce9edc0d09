"""Boxes and anchors: overlap, suppression, matching, and the heads of SSD and Faster R-CNN."""
