"""The page at /ui."""

from fastapi import APIRouter

from opweave_server.service import Service


def ui_routes(service: Service) -> APIRouter:
    return APIRouter(prefix="/ui", include_in_schema=False)
