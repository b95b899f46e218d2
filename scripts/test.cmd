@echo off
rem Set everything up if needed, then run the tests. Arguments go to pytest.
setlocal
if not defined PYTHON call "%~dp0setup\find-python.cmd"
"%PYTHON%" "%~dp0setup\launch.py" test %*
exit /b %errorlevel%
