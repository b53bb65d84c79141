def export_model(outputs):
    raise NotImplementedError
