"""Brings what another release of TVM wrote to this one, without giving it to TVM's loader."""
