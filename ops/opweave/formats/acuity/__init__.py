"""Exports of VeriSilicon's Acuity toolkit."""
