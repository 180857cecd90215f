"""Models for other programs, from an engine or from files alike.

    sources/  ->  model.ExportedModel  ->  writers/  ->  storage.publishing

A source describes the model, and reads nothing yet. A writer makes its tensors one at a time, and knows one format.
`publishing.export_model` joins the two for a trained model, and `output.QuantizedOutput` for a quantized one.
"""
