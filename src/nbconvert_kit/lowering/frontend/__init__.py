"""ONNX operators of every opset, each built from core operators by one short rule."""
