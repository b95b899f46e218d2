@echo off
rem Build two wheels that need no compiler. See --help.
setlocal
if not defined PYTHON call "%~dp0setup\find-python.cmd"
"%PYTHON%" "%~dp0setup\wheels.py" %*
exit /b %errorlevel%
