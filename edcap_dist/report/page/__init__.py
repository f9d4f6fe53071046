"""The audit as HTML. Its templates, styles and scripts are in `report/templates`."""
