"""The API's request and response models, shared by the server and the client.

Field names, and the class names that appear in the OpenAPI document, are public API.
"""
